from continuo.engine.orchestrator.parent_link import HeartbeatSender as HeartbeatSender
