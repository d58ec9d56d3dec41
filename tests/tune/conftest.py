from ..cli.conftest import cli, device, fresh  # noqa: F401
