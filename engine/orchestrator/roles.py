"""Runs the loop of a child's role. Each role greets the front first, and then imports only what it uses."""

from pathlib import Path

from continuo.engine.orchestrator.parent_link import ParentLink
from continuo.managers.control_messages import ON_CALLS, ON_REQUESTS, ON_TOKENS


def run_role(role: str, folder: Path | None, serial: int) -> None:
    """Returns only after a failure, which it has reported to the front."""
    carries, run = {
        "worker": (ON_REQUESTS, _run_worker),
        "detokenizer": (ON_TOKENS, _run_detokenizer),
        "plugin": (ON_CALLS, _run_plugin),
    }[role]
    link = ParentLink(folder, serial, carries, is_paced=role == "detokenizer")
    try:
        run(link)
    except Exception as error:
        link.report_failure(error)


def _run_worker(link: ParentLink) -> None:
    from continuo.engine.orchestrator.ranks import RankError
    from continuo.engine.orchestrator.worker_loop import run_worker

    _keep_views_in_private_folder(link)
    try:
        run_worker(link)
    except RankError as error:
        link.report_failure(error, is_secondary=True)


def _run_detokenizer(link: ParentLink) -> None:
    from continuo.engine.orchestrator.detokenizer_loop import run_detokenizer

    run_detokenizer(link)


def _run_plugin(link: ParentLink) -> None:
    from continuo.engine.orchestrator.plugin_loop import PluginLoop

    _keep_views_in_private_folder(link)
    PluginLoop(link).run()


def _keep_views_in_private_folder(link: ParentLink) -> None:
    from continuo.engine.pinning.views import keep_views_in

    if link.folder:
        keep_views_in(link.folder / f"files-{link.serial}")
