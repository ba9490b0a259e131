"""All that surrounds the rounds: flags, the launch, the run's folder, and what the user sees."""

from spg_support.moved import forwarder

__getattr__ = forwarder("run")
