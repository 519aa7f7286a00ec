"""Which data to read, and how to share it out among simulated clients."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from fl_debias.base.errors import UserError
from fl_debias.base.settings import AbsolutePath, Holder, Listed, Settings, one_of
from fl_debias.data.tables.rules import Rules, SiteMapping, read_recode

BENCHMARKS = (
    *("digits", "mnist", "fashion-mnist", "biased-mnist", "multicolor-mnist", "cifar10"),
    *("cifar100", "tiny-imagenet", "corrupted-cifar10", "celeba", "civilcomments"),
)
_BIASED = (
    "digits",
    "biased-mnist",
    "multicolor-mnist",
    "corrupted-cifar10",
    "celeba",
    "civilcomments",
)
# From Python these may come as numbers: [40, 60], or -9 alone.
_AS_TEXT = BeforeValidator(lambda v: list(map(str, v if isinstance(v, list | tuple) else [v])))
_JOINED = BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list | tuple) else v)


class DataSettings(Holder):
    is_whole: ClassVar[bool] = True  # one site's part may lack classes, or have one row of some

    name: str = "digits"
    """A [benchmark](data.md); the [form](data.md) of your own data, which is recognised
    from `data.path`; or a `module:function` that takes `data.path` and returns torch Datasets."""
    path: AbsolutePath | None = None
    """The file or folder to read. MNIST, Fashion-MNIST and CIFAR are downloaded without it."""
    in_memory: str | None = None
    """Set for you: marks the object that was passed as `data=` in Python."""
    all_test: bool = False
    """Set for you by `evaluate`: every labelled row is a test row."""
    as_held: bool = False
    """Set for you: a model that is taken as it is gets its inputs unscaled."""
    cache: AbsolutePath = Path("data")
    """Where downloads and decoded images go."""
    rho: float = Field(default=0.95, gt=0, le=1)
    """Share of training samples that follow the planted bias."""
    second_rho: float = Field(default=0.95, gt=0, le=1)
    """The same for the right half of Multi-Color MNIST."""
    severity: int = Field(default=4, ge=1, le=5)
    """Of the corruptions, where Corrupted-CIFAR10 is generated."""
    frost: AbsolutePath | None = None
    """A folder of frost photographs for that; without it, a texture is drawn."""
    balanced_splits: bool = False
    """For CelebA: validate and test on equally large groups, as the BISE paper does."""
    label: Annotated[str | None, _JOINED] = None
    """The column to predict, or several yes-or-no columns: `a,b,c`."""
    task: str | None = None
    """The kind of target: `classes`, `labels` or `number`. By default it follows from the data."""
    audit: Annotated[list[str], Listed] = []
    """Columns to report on. They change neither training nor the features."""
    classes: Annotated[list[str], Listed] = []
    """The label's values; of two, the last is the positive one. A client that has any other is
    refused. By default: all that occur, sorted."""
    bias: Annotated[list[str], Listed] = []
    """The sensitive or shortcut columns."""
    bands: Annotated[list[str], _AS_TEXT, Listed] = []
    """Edges that cut a numeric bias into bands: `40,60`, or `age:40,age:60` among several. In
    simulation, a bias with many values gets three bands of equal size."""
    client: str | None = None
    """The column that names each row's site. Without it, `partition` deals the rows out."""
    holdout: Annotated[list[str], _AS_TEXT, Listed] = []
    """Clients that never train. All their rows are test rows, and are scored apart."""
    group: str | None = None
    """The column, such as a patient's id, whose rows stay in one split. By default one that
    plainly names a person; `none` splits row by row."""
    split: str | None = None
    """The column that says train, validation or test (or 0, 1, 2)."""
    image: str | None = None
    """The column of image files."""
    text: Annotated[str | None, _JOINED] = None
    """The column of texts, or several: `title,body`."""
    features: Annotated[list[str], Listed] = []
    """The only columns that the model reads, beside any text or image. By default all of a table's
    and none of an image list's."""
    bias_as_feature: bool = False
    """Let the model see a table's bias columns."""
    ignore: Annotated[list[str], Listed] = []
    """Columns of a table that are not features."""
    categorical: Annotated[list[str], Listed] = []
    """Columns of a table to read as categories, whatever they look like."""
    numeric: Annotated[list[str], Listed] = []
    """Columns of a table to read as numbers, even at a site where they are empty."""
    columns: Annotated[list[str], Listed] = []
    """Set for you: the order of a table's columns, which an array given to `predict` follows."""
    missing: Annotated[list[str], _AS_TEXT, Listed] = []
    """Further values that mean missing: `-9` in every column, or `chol:0` in one."""
    not_missing: Annotated[list[str], _AS_TEXT, Listed] = []
    """Values that only look missing: `NA` in every column, or `region:NA` in one."""
    units: Annotated[list[str], Listed] = []
    """How columns are written, where that is open: `weight:kg`, or `seen:day-first` for dates."""
    recode: Annotated[list[str], Listed] = []
    """In simulation, what a site's mapping does: `sex:M=male` for all rows, or `north@sex:1=male`
    and `north@chol*38.67` for one client's."""
    may_differ: Annotated[list[str], Listed] = []
    """Columns whose codes or sizes truly differ between sites, and are not compared."""
    sheet: str | None = None
    """The sheet of a spreadsheet. By default the one that has the label and bias columns."""
    encoding: str | None = None
    """Of a CSV file, such as `windows-1250`. By default it is guessed, and `check` shows it."""
    decimal: Literal["point", "comma"] | None = None
    """`point` or `comma`, where a table's numbers leave it open."""
    image_size: int | None = Field(default=None, ge=8, le=1024)
    """Side, in pixels, that image files are resized to. For your own: a pretrained model's size, or
    else theirs, up to 64."""
    skip_unreadable: bool = False
    """Leave out images that are missing or corrupt, and count them in the report."""
    pixel_range: Annotated[list[float], Listed] = []
    """The least and greatest value of deep images whose tags do not say, such as `0,4095`. In
    simulation they are found from the files."""
    window: Annotated[list[str], _AS_TEXT, Listed] = []
    """What to show of deep images, whatever their tags say: the values from `-160,240`, or `each`
    for each image's own darkest to brightest, as suits MRI."""
    pixels: Literal["symmetric", "unit", "faint", "imagenet", "cifar"] = "symmetric"
    """Scale pixels to [-1, 1], [0, 1] or [0, 1/255], or standardise them as for ImageNet or
    CIFAR."""
    tokenizer: str | None = None
    """A transformers tokenizer; by default the model's. Without one, texts are bags of words."""
    backbone: str | None = None
    """Set for you: the frozen model that turns images or texts into features."""
    max_tokens: int = Field(default=128, ge=4, le=4096)
    """A frozen model reads a longer text in pieces of this length; `transformer` cuts it."""
    share: float = Field(default=1.0, gt=0, le=1)
    """Use this share of the rows, for a quick look."""
    validation: float = Field(default=0.1, ge=0, le=0.5)
    """Share of the training rows held out for validation, unless the data has such a split."""
    test: float = Field(default=0.25, gt=0, le=0.5)
    """Share of all rows held out for testing, unless the data has such a split."""
    splitting: Literal["stratified", "independent"] = "stratified"
    """Hold out a share of every group, or let each row's own content decide. The second leaves the
    other rows where they are when one is added, and `privacy.epsilon` always uses it."""

    parsing: Rules = Rules()
    """Set for you: the rules by which inputs are read. A run keeps those that it began with."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if ":" in name or name in BENCHMARKS:
            return name
        from fl_debias.data.forms.registry import FORMS  # each form imports these settings

        return one_of(name, [*BENCHMARKS, *FORMS])

    @field_validator("task")
    @classmethod
    def _kind(cls, task: str | None) -> str | None:
        from fl_debias.tasks.table import TASKS  # it imports PyTorch

        return task and one_of(task, TASKS)

    @field_validator("bands")
    @classmethod
    def _numbers(cls, entries: list[str]) -> list[str]:
        if not all(math.isfinite(float(entry.rpartition(":")[2])) for entry in entries):
            raise ValueError("each edge must be a number")
        return entries

    @field_validator("pixel_range")
    @classmethod
    def _rising(cls, ends: list[float]) -> list[float]:
        if ends and not (len(ends) == 2 and ends[0] < ends[1]):
            raise ValueError("it should be two numbers, the lower first")
        return ends

    @field_validator("window")
    @classmethod
    def _window(cls, ends: list[str]) -> list[str]:
        if ends != ["each"]:
            cls._rising(list(map(float, ends)))
        return ends

    @field_validator("recode")
    @classmethod
    def _readable(cls, entries: list[str]) -> list[str]:
        read_recode(entries)
        return entries

    @property
    def form(self) -> str:
        """`name`, except that every user's function is of the form datasets."""
        return "datasets" if ":" in self.name else self.name

    @property
    def is_own(self) -> bool:
        return self.name not in BENCHMARKS

    @property
    def is_listed(self) -> bool:
        """Whether it is a user's data whose columns the settings name."""
        return self.is_own and self.form not in ("image-folders", "datasets")

    @property
    def own_client(self) -> str | None:
        """At a real site, its name."""
        return None

    @property
    def own_mapping(self) -> SiteMapping:
        """At a real site, what its node.toml maps."""
        return SiteMapping()

    @property
    def mappings(self) -> dict[str, SiteMapping]:
        """By client. Only a real site itself may rewrite its data."""
        return read_recode(self.recode) if self.is_whole else {"": self.own_mapping}

    @property
    def has_bias_labels(self) -> bool:
        return self.name in _BIASED or bool(self.bias)

    def folder_holding(self, pattern: str, inside: str) -> Path:
        """For a benchmark that cannot be downloaded: `path`, or the folder `inside` it."""
        root = self.path or self.cache
        for folder in (root / inside, root):
            if any(folder.glob(pattern)):
                return folder
        raise UserError(
            f"The {self.name} data is not in {root}: there is no {pattern}. "
            f"Unpack it into {root / inside}, or set data.path to its folder."
        )


class SiteDataSettings(DataSettings):
    is_whole: ClassVar[bool] = False
    site: str | None = None
    mapping: SiteMapping = SiteMapping()

    @property
    def own_client(self) -> str | None:
        return self.site

    @property
    def own_mapping(self) -> SiteMapping:
        return self.mapping


class PartitionSettings(Settings):
    kind: Literal["iid", "dirichlet", "pathological", "feature", "file"] = "dirichlet"
    """How rows are dealt to simulated clients."""
    alpha: float = Field(default=0.5, gt=0)
    """Dirichlet concentration over labels: smaller is more skewed."""
    classes: int = Field(default=2, ge=1)
    """Classes a client holds in a pathological partition."""
    shift: float = Field(default=1.0, gt=0, le=4)
    """How far the clients' inputs differ in a feature partition."""
    file: AbsolutePath | None = None
    """A CSV with the columns index, client and, optionally, split. Implies its kind."""
    min_size: int = Field(default=10, ge=1)
    """Fewest training rows a client may be dealt."""
    pool: bool = False
    """Merge the official training and test sets and split again, as the DBE paper does."""
