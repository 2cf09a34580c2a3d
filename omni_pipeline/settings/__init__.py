"""Every setting: what it is (`schema`), where it comes from (`loading`), and when it may change (`changes`)."""

from omni_pipeline.settings.schema import BackendName, Sampling, Settings, StageSettings

__all__ = ["BackendName", "Sampling", "Settings", "StageSettings"]
