"""The supervisor process of an embedded `Farm`."""

from farm.channel import Channel, Message
from farm.config import config_reader
from farm.errors import FarmError
from farm.supervisor.supervisor import Supervisor


def main(parent: Channel, setup: Message) -> None:
    read_config = config_reader(*setup["arguments"])
    try:
        Supervisor(read_config, parent.send).run(read_config())
    except FarmError as error:
        parent.send({"failed": error.message})
