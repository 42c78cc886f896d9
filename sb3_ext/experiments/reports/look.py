"""How a sweep's figures look. None of it changes a run."""

from dataclasses import dataclass, field

from gym_hardexplore.checks import check_flag, check_integer, check_number

MAX_INCHES = 50


@dataclass(frozen=True)
class Look:
    """An experiment's ``figures`` table.

    :param size: Width and height in inches, the legend included. None suits each figure's contents.
    :param font_size: In points.
    :param title: None is the experiment's, and empty text is none.
    :param captions: Whether panels say what their lines and bands are.
    :param short_legends: Whether to leave tuned settings out of the agents' labels.
    :param names: What figures and LaTeX tables call some agents and environments, by their labels.
    :param light: Whether heatmaps are on white.
    :param columns: Panels in a row.
    """

    size: list[float] | None = None
    font_size: float = 10
    title: str | None = None
    captions: bool = True
    short_legends: bool = False
    names: dict[str, str] = field(default_factory=dict)
    light: bool = False
    columns: int = 3

    def __post_init__(self) -> None:
        if self.size is not None and not (isinstance(self.size, list) and len(self.size) == 2):
            raise ValueError(f"size must be a width and a height in inches, got {self.size!r}")
        for side in self.size or ():
            check_number("each side of size", side, 1, MAX_INCHES)
        check_number("font_size", self.font_size, 4, 40)
        check_integer("columns", self.columns, 1, 20)
        for name in ("captions", "short_legends", "light"):
            check_flag(name, getattr(self, name))
        if not isinstance(self.title, str | None):
            raise ValueError(f"title must be text in quotes, got {self.title!r}")
        if not isinstance(self.names, dict) or not all(isinstance(n, str) and n for n in self.names.values()):
            raise ValueError(f'names must be a table of text, as in names.rnd = "RND", got {self.names!r}')

    def name(self, label: str) -> str:
        return self.names.get(label, label)
