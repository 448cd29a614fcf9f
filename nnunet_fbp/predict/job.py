"""One case of a folder from its files to its results, wherever that runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nnunet_fbp._support.files import files_digest
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.record import Origin, Record
from nnunet_fbp.predict.writing import ResultFiles, write_prediction
from nnunet_fbp.scans.cases import Case, read_labels


@dataclass(frozen=True)
class Job:
    """A case, the files that it is to give, and where it came from."""

    case: Case
    files: ResultFiles
    scans: Path
    series: tuple[str, ...] = ()
    previous_stage: Path | None = None  # a cascade's label map

    @property
    def name(self) -> str:
        """The case's name."""
        return self.case.name

    @property
    def origin(self) -> Origin:
        """What the record says of the case's files as they are now."""
        return Origin(
            case=self.name,
            input={"path": str(self.scans), "series": self.series},
            source=[source.manifest() for source in self.case.sources],
            source_digest=files_digest([*self.case.paths, *filter(None, [self.previous_stage])]),
        )

    def run(self, configuration: Configuration, load: Callable[[], LoadedModel]) -> Record:
        """Read, label and write the case."""

        def read() -> InputScan:
            scans = self.case.read(configuration.ct_channels)
            previous = read_labels(self.previous_stage, scans[0].image).image if self.previous_stage else None
            return InputScan([scan.image for scan in scans], previous, scans[0].remarks, scans[0].nifti_header)

        origin = self.origin  # A file that changes during the run is then redone by --continue_prediction.
        return write_prediction(run_pipeline(read, load), configuration, self.case, self.files, origin)
