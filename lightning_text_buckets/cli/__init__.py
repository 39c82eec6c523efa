"""The Hydra commands: ``ltb-train``, ``ltb-test``, ``ltb-predict``, ``ltb-report`` and ``ltb-cache``."""
