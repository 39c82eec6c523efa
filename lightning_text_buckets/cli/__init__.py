"""The Hydra commands: ``ltb-train``, ``-test``, ``-predict``, ``-report``, ``-prepare`` and ``-cache``."""
