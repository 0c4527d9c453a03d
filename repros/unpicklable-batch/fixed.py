# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The sample holds only what can be pickled."""

from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        words = [word.lower() for word in ["A", "Red", "Kite"]]
        return {"index": index, "words": words}


loader = DataLoader(Captions(), batch_size=None, num_workers=1, multiprocessing_context="fork")
for sample in loader:
    print(sample)
