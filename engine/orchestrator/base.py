from continuo.engine.orchestrator import Orchestrator
from continuo.managers.cluster.commands import CallRejected, Pause

__all__ = ["CallRejected", "Orchestrator", "Pause"]
