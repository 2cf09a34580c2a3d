# Sourced by setup.sh: runs steps side by side, each with a log, and shows how far they are.

logs=.venv/logs
running=()  # the names of the steps, at the index of their process id

fail() { echo "error: $1" >&2; exit 1; }

# start_step NAME COMMAND...
start_step() {
    local name=$1
    shift
    mkdir -p "$logs"
    : >"$logs/$name.log"
    set -m  # a process group of its own, so that stop_steps reaches its compilers too
    "$@" </dev/null >>"$logs/$name.log" 2>&1 &
    running[$!]=$name
    set +m
}

# Waits for every step. The first one to fail ends the script.
finish_steps() {
    local pid next_line=15
    while [ ${#running[@]} -gt 0 ]; do
        sleep 0.5
        for pid in "${!running[@]}"; do
            if kill -0 "$pid" 2>/dev/null; then continue; fi
            wait "$pid" || fail_step "${running[pid]}"
            unset "running[pid]"
        done
        if [ -t 1 ]; then
            printf '\r\033[K%.79s' "$(progress)"
        elif [ $SECONDS -ge $next_line ]; then
            progress
            next_line=$((SECONDS + 15))
        fi
    done
    clear_progress
}

stop_steps() {
    local pid
    for pid in "${!running[@]}"; do
        disown "$pid" 2>/dev/null || true  # or bash prints "Terminated"
        kill -- "-$pid" 2>/dev/null || true
    done
    # Ninja needs a moment to pass the signal on to its compilers.
    for pid in "${!running[@]}"; do
        for _ in {1..50}; do
            kill -0 -- "-$pid" 2>/dev/null || break
            sleep 0.1
        done
    done
}

fail_step() {
    local log=$logs/$1.log cause
    # pip's own "subprocess-exited-with-error" says nothing; the compiler's or CMake's line does.
    cause=$(awk '
        /subprocess-exited-with-error/ { next }
        /CMake Error/ { getline reason; print reason == "" ? $0 : reason; exit }
        /error: |^ERROR: |Error: / { sub(/^.*(error|ERROR): /, ""); print; exit }
    ' "$log" | sed 's/^ *//' | cut -c1-200)
    clear_progress
    fail "could not install $1 (${cause:-no reason given}); see $log, then run the command again"
}

progress() {
    local name state line
    line=$(printf '%d:%02d' $((SECONDS / 60)) $((SECONDS % 60)))
    for name in ${running[@]+"${running[@]}"}; do
        state=$(awk '
            $1 ~ /^\[[0-9]+\/[0-9]+\]$/ { state = "compiling " $1 }
            $1 == "Collecting" { state = "fetching" }
            $1 == "Installing" && $2 == "collected" { state = "unpacking" }
            $1 == "downloading" { state = "downloading " $4 }
            END { print state ? state : "starting" }
        ' "$logs/$name.log")
        line+="  $name: $state"
    done
    echo "$line"
}

clear_progress() {
    if [ -t 1 ]; then printf '\r\033[K'; fi
}
