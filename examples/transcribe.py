"""From audio to text: wav2vec2, flashlight-text's CTC beam search, and an lmtrain model of lowercase words.

pip install 'lmtrain[hf,flashlight]' soundfile
python examples/transcribe.py runs/ptb words.txt speech.wav
"""

import argparse
from pathlib import Path

import soundfile
import torch
from flashlight.lib.text import decoder as flashlight
from transformers import AutoModelForCTC, AutoProcessor

import lmtrain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a run folder, an export or an n-gram file")
parser.add_argument("words", type=Path, help="a text of the words that can be recognised")
parser.add_argument("audio", nargs="+", help="files at 16 kHz")
parser.add_argument("--acoustic", default="facebook/wav2vec2-base-960h")
parser.add_argument("--weight", type=float, default=2.0, help="of the language model's log10 scores")
args = parser.parse_args()

processor, acoustic = AutoProcessor.from_pretrained(args.acoustic), AutoModelForCTC.from_pretrained(args.acoustic)
letters = {letter.lower(): index for letter, index in processor.tokenizer.get_vocab().items()}
words = sorted({word for word in args.words.read_text("utf-8-sig").split() if set(word) <= letters.keys() - {"|"}})

model = lmtrain.load(args.model)
language = model.flashlight(words)

# The lexicon. Until a word is whole, the search goes by its score at the start of a sentence.
trie, space = flashlight.Trie(len(letters), letters["|"]), letters["|"]
start = language.start(False)
for index, word in enumerate(words):
    trie.insert([*(letters[letter] for letter in word), space], index, language.score(start, index)[1])
trie.smear(flashlight.SmearingMode.MAX)
options = flashlight.LexiconDecoderOptions(
    beam_size=50,
    beam_size_token=len(letters),
    beam_threshold=25,
    lm_weight=args.weight,
    word_score=0,
    unk_score=-torch.inf,
    sil_score=0,
    log_add=False,
    criterion_type=flashlight.CriterionType.CTC,
)
decoder = flashlight.LexiconDecoder(options, trie, language, space, letters["<pad>"], -1, [], False)

for path in args.audio:
    samples, rate = soundfile.read(path, always_2d=True)
    with torch.inference_mode():
        logits = acoustic(**processor(samples.mean(1), sampling_rate=rate, return_tensors="pt")).logits
    emissions = logits[0].log_softmax(1).contiguous()
    best = decoder.decode(emissions.data_ptr(), *emissions.shape)[0]
    print(path, *(words[index] for index in best.words if index >= 0))
