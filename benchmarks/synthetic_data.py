"""Deterministic generators of filler text and files."""

import io
import random
import zipfile
from itertools import accumulate

import wordfreq
from reportlab.pdfgen.canvas import Canvas


class TextGenerator:
    """Samples English words at their real frequencies."""

    def __init__(self) -> None:
        self.rng = random.Random(1)
        self._words = wordfreq.top_n_list("en", 50_000)
        self._cumulative_weights = list(accumulate(wordfreq.word_frequency(word, "en") for word in self._words))

    def generate_text(self, min_words: int, max_words: int) -> str:
        word_count = self.rng.randint(min_words, max_words)
        return " ".join(self.rng.choices(self._words, cum_weights=self._cumulative_weights, k=word_count)) + "."

    def generate_question(self, text: str) -> str:
        """Return a question that contains five random words of `text`."""
        return f"What did I say about the {' '.join(self.rng.sample(text.split(), 5))}?"

    def generate_numbered_lines(self, line_count: int) -> str:
        return "".join(f"{line_index} {self.generate_text(6, 10)}\n" for line_index in range(line_count))

    def generate_pdf(self, page_count: int) -> bytes:
        buffer = io.BytesIO()
        canvas = Canvas(buffer)
        for _ in range(page_count):
            for line_index in range(45):
                canvas.drawString(40, 800 - 16 * line_index, self.generate_text(10, 12))
            canvas.showPage()
        canvas.save()
        return buffer.getvalue()

    def generate_zip(self, file_count: int) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for file_index in range(file_count):
                archive.writestr(f"{file_index}.txt", self.generate_numbered_lines(50))
        return buffer.getvalue()


def generate_expenses_csv(row_count: int) -> str:
    """Return a CSV with semicolons, decimal commas and day-first dates."""
    rng = random.Random(1)
    rows = ["Date;Shop;Note;Amount"]
    for row_index in range(row_count):
        date = f"{rng.randint(1, 28)}.{rng.randint(1, 12)}.2024"
        shop = f"Shop {rng.randint(1, 40)}"
        amount = f"{rng.randint(0, 2500)},{rng.randint(0, 99):02} €"
        rows.append(f"{date};{shop};Receipt {row_index};{amount}")
    return "\n".join(rows)
