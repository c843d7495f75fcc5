"""Who holds which key."""

import hmac

from sayso.config.load import Config
from sayso.state import StateDir


class Keys:
    def __init__(self, config: Config, state: StateDir) -> None:
        self.agents = {name: agent.key or state.key(f"agent-{name}") for name, agent in config.agents.items()}
        self.operator = config.settings.operator_key or state.key("operator")
        self.signing = state.key("signing")
        # A dict compares text only when its keyed hash matches, so the time of a look-up tells nothing of a key.
        self._agents = {key: name for name, key in self.agents.items()}

    @property
    def secrets(self) -> set[str]:
        return {*self.agents.values(), self.operator, self.signing}

    def agent(self, key: str) -> str | None:
        return self._agents.get(key)

    def is_operator(self, key: str) -> bool:
        return key.isascii() and hmac.compare_digest(key, self.operator)
