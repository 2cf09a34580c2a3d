"""OpenAI's protocols: models, chat completions, speech, transcriptions and Realtime."""
