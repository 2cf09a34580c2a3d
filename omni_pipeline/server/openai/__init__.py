"""OpenAI's protocols on `Engine.chat`: models, chat completions and Realtime."""
