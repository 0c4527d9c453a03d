# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""CTC loss does not check its labels, so make them in a way that does."""

import torch

torch.manual_seed(0)
alphabet = "-abcdefghij"  # class 0 is the blank
head = torch.nn.Linear(16, len(alphabet))
words = ["Bad".lower(), "fig"]
labels = torch.tensor([[alphabet.index(letter) for letter in word] for word in words])
ctc = torch.nn.CTCLoss()

for _ in range(20):
    log_probs = head(torch.randn(5, 2, 16)).log_softmax(2)
    ctc(log_probs, labels, (5, 5), (3, 3)).backward()
