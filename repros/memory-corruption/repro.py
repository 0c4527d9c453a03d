# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "x86-64"  # builds for Arm keep tensors in mimalloc, which has no such header
# expect = [{ outcome = "crash", signal = "SIGABRT", role = "main" }]
# ///
"""CTC loss writes outside its gradient for a label out of range. The allocator finds out later."""

import torch

torch.manual_seed(0)
alphabet = "-abcdefghij"  # class 0 is the blank
head = torch.nn.Linear(16, len(alphabet))
words = ["Bad", "fig"]
labels = torch.tensor([[alphabet.find(letter) for letter in word] for word in words])  # "B" is -1
ctc = torch.nn.CTCLoss()

for _ in range(20):
    log_probs = head(torch.randn(5, 2, 16)).log_softmax(2)
    ctc(log_probs, labels, (5, 5), (3, 3)).backward()  # writes on the allocator's header
