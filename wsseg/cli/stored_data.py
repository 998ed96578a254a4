"""The data that a command reads with a trained model: the run's own, unless the user says otherwise."""

from wsseg.cli.schema import require_path
from wsseg.config.command import Values, merged
from wsseg.config.data import data_settings


def data_to_read(given: Values, ckpt: str | None) -> Values:
    """The `data` settings stored in `ckpt` with the `given` keys on top, or those alone after a `data=`."""
    data = given
    if ckpt and "name" not in given:
        from wsseg.checkpoint import read_checkpoint

        data = merged(read_checkpoint(ckpt, lazily=True)["wsseg"]["config"].get("data") or {}, given)
    if not data.get("name") and not data.get("root"):
        raise ValueError("Say which data to read, such as data=folder or data=voc, with data.root=<folder>.")
    data = {"name": "folder", **data}
    if (root := data_settings(data).root) is not None:
        try:
            require_path("data.root", root)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error} Say where the data is now with data.root=<folder>.") from None
    return data
