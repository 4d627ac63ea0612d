"""Write stories.jsonl: short stories on many topics, sampled from a SmolLM2 model."""

import json
import random
import re
from pathlib import Path

import kit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORIES_PER_TOPIC = 30
MAX_TOKENS = 200
MIN_WORDS = 60
SEED = 0
TOPICS = (
    "a dragon, a slide at the playground, a new friend, a flower, a fire, a baby, a princess, a dog, a cake, a "
    "robot, the snow, a pirate, a cat, a bird, a fish, a horse, a rabbit, a bear, a lion, a frog, a butterfly, a "
    "monkey, a train, a car, a boat, a bicycle, a kite, a balloon, a ball, a doll, a book, a piano, a painting, a "
    "school, a doctor, a farmer, a wizard, a ghost, the moon, the rain, the beach, a mountain, a river, a forest, "
    "an apple, a pizza, a birthday, a rocket"
).split(", ")
OPENINGS = ["Once upon a time,", "Once there was a", "A long time ago,", "One day,", "One morning,", "There was a"]
REQUESTS = [
    "Write a short story for young children about {}.",
    "Tell a simple bedtime story about {}. Use easy words.",
    "Write a little tale about a child and {}.",
]


def main() -> None:
    rng = random.Random(SEED)
    rows = [(topic, rng.choice(OPENINGS)) for topic in TOPICS for _ in range(STORIES_PER_TOPIC)]
    rng.shuffle(rows)
    chats = [
        [{"role": "user", "content": rng.choice(REQUESTS).format(topic)}, {"role": "assistant", "content": opening}]
        for topic, opening in rows
    ]
    texts = kit.load(MODEL).generate(chats, MAX_TOKENS, temperature=0.8, top_k=40, seed=SEED)
    with open(Path(__file__).with_name("stories.jsonl"), "w", encoding="utf-8") as file:
        for (topic, opening), text in zip(rows, texts, strict=True):
            complete_sentences = re.match(r'.*[.!?]"?(?=\s|$)', opening + text, re.DOTALL)
            if complete_sentences and len(complete_sentences[0].split()) >= MIN_WORDS:
                file.write(json.dumps({"topic": topic, "text": complete_sentences[0]}, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
