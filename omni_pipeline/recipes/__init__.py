"""The engines as pipelines. This is the only place where a model, a backend and a placement meet."""
