"""NPUs and GPUs alike: choosing one, binding threads to it, finding its CPUs and watching its use."""
