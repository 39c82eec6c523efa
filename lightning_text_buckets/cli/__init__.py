"""The Hydra commands: ``ltb-train``, ``ltb-predict`` and ``ltb-report``."""
