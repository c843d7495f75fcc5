"""Who holds which key."""

from hashlib import sha256

from sayso.config.load import Config
from sayso.state import StateDir


class Keys:
    """Keys are looked up by digest, so the time a look-up takes tells nothing about them."""

    def __init__(self, config: Config) -> None:
        state = StateDir(config.state_dir)
        self.agents = {name: agent.key or state.key(f"agent-{name}") for name, agent in config.agents.items()}
        self.operator = config.settings.operator_key or state.key("operator")
        self.signing = state.key("signing")
        self._agents = {_digest(key): name for name, key in self.agents.items()}

    @property
    def secrets(self) -> set[str]:
        return {*self.agents.values(), self.operator, self.signing}

    def agent(self, key: str) -> str | None:
        return self._agents.get(_digest(key))

    def is_operator(self, key: str) -> bool:
        return _digest(key) == _digest(self.operator)


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
