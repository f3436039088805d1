# The default recipe on text8, with the published vocabulary of 44,371 words.
extends: text
data:
  train: ${oc.env:LMTRAIN_DATA,data}/text8/train.txt.gz
  valid: ${oc.env:LMTRAIN_DATA,data}/text8/valid.txt.gz
  test: ${oc.env:LMTRAIN_DATA,data}/text8/test.txt.gz
vocab:
  file: ${oc.env:LMTRAIN_DATA,data}/text8/vocab.txt
