"""What a stored run has cost."""

from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.recipes.schema import make_recipe
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.training.costs import flops_per_token


def flops_of_a_token(run: RunDirectory) -> float:
    recipe = make_recipe((stored := run.read_config()).settings)
    length = recipe.train.sequence_length or recipe.model.context
    return float(stored.flops_per_token or flops_per_token(recipe.model, model_specs(recipe.model), length))


def spent(run: RunDirectory) -> dict[str, float]:
    """Return a run's `tokens` and `flops` so far, and its `parameters`."""
    tokens, stored = max((row.get("tokens", 0) for row in run.read_metrics()), default=0), run.read_config()
    parameters = stored.parameters or count_parameters(model_specs(make_recipe(stored.settings).model))
    return dict(tokens=tokens, flops=tokens * flops_of_a_token(run), parameters=parameters)
