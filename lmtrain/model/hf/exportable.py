from lmtrain.model.exportable import fold_biases as fold_biases
