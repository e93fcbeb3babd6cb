from continuo.engine.orchestrator.sockets import private_folder, restore_folder

__all__ = ["private_folder", "restore_folder"]
