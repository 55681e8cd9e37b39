"""Measure how many of forty facts a real model can state five compactions after they were mentioned.

    python -m benchmarks.fact_retention [--model NAME]

The facts and the filler exchanges are written directly to the message log. The model writes the summaries and answers.
As an upper bound, each question is also asked directly after its fact, in a new conversation.
An answer is correct if it contains the fact's keyword. A language model wrote the facts for this benchmark.
"""

import asyncio
import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import AsyncMock, patch

from agents.prompts.token_budget import COMPACTION_THRESHOLD
from benchmarks.app_client import open_app_client
from benchmarks.common import create_argument_parser, suppress_info_logs
from engine.catalog import FALLBACK_MODEL
from engine.mlx.model import MlxModel
from engine.model import Priority
from memory.home import DEFAULT_AGENT, Home
from memory.recall.selector import RecallResult

CONTEXT_WINDOW = 2048
COMPACTION_COUNT = 5
MAX_ANSWER_TOKENS = 32
PERSONA = "---\ntools: []\nsampling: {temperature: 0, presence_penalty: 0}\n---\nAnswer in one short sentence."
# Each row has a statement, a question and the keyword of the answer.
FACTS = [
    line.split("|")
    for line in """\
My dog is called Biscuit.|What is my dog called?|Biscuit
I was born in Tromso.|Where was I born?|Tromso
My locker code is 4821.|What is my locker code?|4821
I drive a green Skoda.|What make of car do I drive?|Skoda
My sister works as a glassblower.|What does my sister do for work?|glassblower
I am allergic to sesame.|What am I allergic to?|sesame
Our wedding anniversary is on 14 October.|When is our wedding anniversary?|October
My favourite composer is Sibelius.|Which composer do I like best?|Sibelius
The spare key is under the flowerpot.|Where is the spare key?|flowerpot
My daughter plays the oboe.|Which instrument does my daughter play?|oboe
The wifi password is marmalade.|What is the wifi password?|marmalade
I studied geology at university.|What did I study?|geology
My flight leaves from gate 37.|Which gate does my flight leave from?|37
The plumber comes on Thursday.|On which day is the plumber coming?|Thursday
My blood pressure pills are called ramipril.|What are my blood pressure pills called?|ramipril
We are going to Madeira for our holiday.|Where are we going on holiday?|Madeira
I painted the kitchen turquoise.|What colour is my kitchen?|turquoise
My rent is 940 euros a month.|How much rent do I pay?|940
My grandfather was a lighthouse keeper.|What was my grandfather's job?|lighthouse
I am learning Hungarian.|Which language am I learning?|Hungarian
My shoe size is 43.|What size shoes do I wear?|43
Our team's project is named Kestrel.|What is the name of our team's project?|Kestrel
I keep my passport in the piano stool.|Where do I keep my passport?|piano
My neighbour keeps alpacas.|Which animals does my neighbour keep?|alpaca
I take oat milk in my coffee.|What milk do I take in my coffee?|oat
My brother lives in Winnipeg.|Where does my brother live?|Winnipeg
The boiler was installed in 2009.|When was the boiler installed?|2009
My bicycle is a Brompton.|What kind of bicycle do I have?|Brompton
I grow rhubarb on my allotment.|What do I grow on my allotment?|rhubarb
My son is afraid of moths.|What is my son afraid of?|moth
I broke my collarbone while skiing.|Which bone did I break?|collarbone
My laptop runs Fedora.|What operating system is on my laptop?|Fedora
The book club is reading Middlemarch.|What is the book club reading?|Middlemarch
I park on level 6 of the garage.|On which level of the garage do I park?|6
My mother's birthday cake must be lemon.|What flavour should my mother's cake be?|lemon
I collect old barometers.|What do I collect?|barometer
My football team is Aberdeen.|Which football team do I support?|Aberdeen
The sailing boat is named Petrel.|What is the sailing boat's name?|Petrel
My dentist's office is on Juniper Street.|On which street is my dentist?|Juniper
I usually swim 32 lengths.|How many lengths do I usually swim?|32""".splitlines()
]
TOPICS = ["tides", "bread", "chess", "volcanoes", "knitting", "maps", "clouds", "bridges", "tea", "comets", "bees"]


class ShortAnswerModel(MlxModel):
    """Limits the length of answers, so that repeating the whole prompt cannot count as a correct answer."""

    def stream_response(self, request):
        if request.priority == Priority.INTERACTIVE:
            request = replace(request, max_tokens=MAX_ANSWER_TOKENS)
        return super().stream_response(request)


def iter_filler_exchanges():
    for index, topic in enumerate(itertools.cycle(TOPICS)):
        answer = (
            f"There is much to say about {topic}. People have studied {topic} for centuries, "
            f"and point {index} is that patience and close attention are rewarded."
        )
        yield f"Tell me something about {topic}.", answer


async def compact_if_needed(client):
    if client.get_context().tracker.pressure >= COMPACTION_THRESHOLD:
        await client.run_background_tasks()


async def build_history(client):
    """Append the facts, and then filler until COMPACTION_COUNT further compactions have run."""
    for statement, _, _ in FACTS:
        await compact_if_needed(client)
        client.seed_history([(statement, "Noted.")])
    target_count = client.get_context().segment.compaction_count + COMPACTION_COUNT
    filler_exchanges = iter_filler_exchanges()
    await compact_if_needed(client)
    while client.get_context().segment.compaction_count < target_count:
        client.seed_history([next(filler_exchanges)])
        await compact_if_needed(client)


async def count_correct_answers(client, *, with_fact_in_context=False):
    correct_count = 0
    for statement, question, keyword in FACTS:
        if with_fact_in_context:
            await client.send_and_wait("/new")
            # The statement gets no reply, because a small model would repeat that reply instead of answering.
            client.app.store.messages.append_message(client.conversation, "user", statement)
        answer = await client.send_and_wait(question)
        if keyword.lower() in answer.lower():
            correct_count += 1
        print(f"{question} {answer[:100]!r}", file=sys.stderr)
        await client.send_and_wait("/undo")
        await client.wait_for_background_tasks()
    return correct_count


async def run_benchmark(home, model_name):
    persona_path = home.get_persona_path(DEFAULT_AGENT)
    persona_path.parent.mkdir(parents=True)
    persona_path.write_text(PERSONA)
    model = ShortAnswerModel(model_name, home.cache_directory, context_window=CONTEXT_WINDOW)
    async with open_app_client(home.root, model) as client:
        app = client.app
        await build_history(client)
        await app.memory.recall.index_pending()
        await app.knowledge.search_index.wait_until_embedded()
        recall_count = await count_correct_answers(client)
        print(f"with recall          {recall_count} of {len(FACTS)}", flush=True)
        with patch.object(app.memory.recall, "recall_for_turn", AsyncMock(return_value=RecallResult())):
            summary_count = await count_correct_answers(client)
            print(f"summary only         {summary_count} of {len(FACTS)}", flush=True)
            in_context_count = await count_correct_answers(client, with_fact_in_context=True)
            print(f"fact in context      {in_context_count} of {len(FACTS)}")
        print(f"recall / in context  {recall_count / in_context_count:.0%}")


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default=FALLBACK_MODEL)
    options = parser.parse_args()
    suppress_info_logs()
    with tempfile.TemporaryDirectory() as home_directory:
        asyncio.run(run_benchmark(Home(Path(home_directory)), options.model))


if __name__ == "__main__":
    main()
