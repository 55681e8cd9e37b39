"""Random text for tests of token estimation and truncation."""

from wordfreq import top_n_list


def generate_prose(language, rng):
    """Return 10 to 150 common words of `language`, sampled with Zipf-like frequencies."""
    vocabulary = top_n_list(language, 3000)
    weights = [1 / (rank + 5) for rank in range(len(vocabulary))]
    words = rng.choices(vocabulary, weights, k=rng.randint(10, 150))
    separator = "" if language == "zh" else " "
    return separator.join(words) + "."
