"""The importer of Stable-Baselines3 zips, with the statistics and configuration that lie beside them."""

from policyport.importers.checkpoint import Checkpoint, file_hashes
from policyport.importers.options import ImportOptions
from policyport.importers.readers.archive import Archive, map_file
from policyport.importers.sb3.normalizer import normalization_of
from policyport.importers.sb3.policy import assemble
from policyport.importers.sb3.run_folder import RunFolder
from policyport.importers.sb3.saved import DATA, VERSION, WEIGHTS, SavedModel
from policyport.importers.sb3.step import extended, with_normalizer
from policyport.models.step.policy import Policy

_JOINING_GOALS = "joining the environment's observation and desired_goal, in that order, as HER did before 1.1"
_ANY_NORMALIZER = (
    "VecNormalize, if training used it: no statistics lie beside the zip, and it does not show whether there were any "
    "(give --normalizer FILE or none)"
)


def recognises(checkpoint: Checkpoint) -> bool:
    path = checkpoint.path
    if checkpoint.kind == "folder":
        return (path / DATA).is_file() and (path / WEIGHTS).is_file()
    archive = Archive(map_file(path), str(path))
    return sum(name in archive for name in (DATA, WEIGHTS, VERSION)) > 1


def load(checkpoint: Checkpoint, options: ImportOptions) -> Policy:
    saved = SavedModel(checkpoint)
    model, run = saved.model(options.activation), RunFolder(saved)
    config = run.config(options.config)
    if options.normalizer is None:
        normalization = run.normalization(config, model.observation_space)
        origin = "found beside the model" if normalization else "no statistics lie beside the model"
    else:
        normalization, origin = None if options.normalizer is False else normalization_of(options.normalizer), "option"
    unsettled = options.normalizer is None and normalization is None and run.leaves_normalizer_open(config)
    if normalization is not None and saved.flattens_goals:
        normalization = normalization.with_goals_joined()
    source = extended(
        with_normalizer(model.source, normalization, origin),
        files=file_hashes(config.path) if config.path else {},
        left_to_caller=[_ANY_NORMALIZER] * unsettled + [_JOINING_GOALS] * saved.flattens_goals,
    )
    return assemble(model.with_source(source), normalization, config.wrappers, options)
