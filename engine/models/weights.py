from continuo.engine.models.loader import Weights  # noqa: F401
