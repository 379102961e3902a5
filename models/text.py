"""Turn sentences into a text model's inputs."""

from transformers import AutoTokenizer

from models.workload import Arrays

TOKENS = 64


def tokenize(repository: str, sentences: list[str], inputs: tuple[str, ...]) -> Arrays:
    """The named inputs, padded or cut to `TOKENS` positions."""
    encoded = AutoTokenizer.from_pretrained(repository)(
        sentences,
        padding="max_length",
        truncation=True,
        max_length=TOKENS,
        return_token_type_ids=True,
        return_tensors="np",
    )
    return {name: encoded[name] for name in inputs}
