"""`python -m continuo` is the `continuo` command."""

from continuo.entrypoints.cli.main import main

raise SystemExit(main())
