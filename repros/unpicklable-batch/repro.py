# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "main", frame = "_try_get_data", output = "pickle" }]
# ///
"""A worker cannot pickle a sample and drops it, and the loader waits for it for ever."""

from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        words = (word.lower() for word in ["A", "Red", "Kite"])  # a generator cannot be pickled
        return {"index": index, "words": words}


loader = DataLoader(Captions(), batch_size=None, num_workers=1, multiprocessing_context="fork")
for sample in loader:
    print(sample)
