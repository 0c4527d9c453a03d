"""Which objects some code can reach: from its variables, and the globals that it names.

Of the user's own classes and modules, only the attributes that the code names are followed. So two
threads that run methods of one object do not both reach all of it.
"""

from collections import deque
from collections.abc import Iterable

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.references.heap import Class, Frame, Heap
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.knowledge.objects import ObjectKind

MAX_OBJECTS = 3000
_PAUSE_EVERY = 128
# Having one of these gives no way to end a wait inside it.
_CLOSED = (ObjectKind.OPAQUE, ObjectKind.EVENT_LOOP, ObjectKind.TASK)
_NOT_DATA = ("frame", "traceback", "code", "wrapper_descriptor", "method_descriptor")
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "globals"})
_OF_A_THREAD = ("_target", "_args", "_kwargs")
_PLAIN_BASES = ("object", "Thread", "BaseProcess", "Process", "ABC", "Generic")


class Reach:
    """`found` has each object, and the last name in the user's code on the way to it.

    `globals` has the variables that were named, as their module's dict and the name. `numbers` has
    the integers, in the same way. Unless the search `is_whole`, it was cut short.
    """

    def __init__(self, heap: Heap, limit: int = MAX_OBJECTS) -> None:
        self._heap, self._limit = heap, limit
        self.found: dict[int, str | None] = {}
        self.noted: dict[int, str] = {}
        self.globals: set[tuple[int, str]] = set()
        self.numbers: dict[int, str | None] = {}
        self.is_whole = True
        self._waiting: deque[tuple[int, Class]] = deque()
        self._names: set[str] = set()
        self._unnamed: dict[str, list[int]] = {}  # attributes that no code has named so far

    def add(self, address: int, name: str | None = None) -> None:
        if address in self.found or not (of := self._heap.class_of(address)):
            return
        if of.is_int:
            self.numbers[address] = self.numbers.get(address) or name
        elif of.kind or not (of.is_leaf or of.name in _NOT_DATA):
            self.found[address] = name
            self._waiting.append((address, of))

    def note(self, address: int, name: str) -> None:
        """Count an object as found, but nothing that it leads to."""
        self.noted[address] = name

    def add_all(self, addresses: Iterable[int], name: str | None = None) -> None:
        for address in addresses:
            self.add(address, name)

    def add_frame(self, frame: Frame) -> None:
        heap = self._heap
        with debug.ignoring(OSError, ValueError):
            for name, value in heap.frames.variables_at(frame.address):
                self.add(value, name if frame.is_users else None)
            code = heap.frames.code_of(frame.address)
            # The globals of `threading` and its like list every thread.
            if not PythonKind.BLOCKING.matches(frame.place):
                self._add_code(code, heap.globals_of(frame), frame.is_users)
            self.add_all(heap.blocks(frame))

    def add_names(self, names: Iterable[str]) -> None:
        """Count these attributes as named."""
        new = set(names) - self._names
        self._names |= new
        for name in list(self._unnamed) if new & _ANY_ATTRIBUTE else new:
            self.add_all(self._unnamed.pop(name, ()), name)

    def run(self) -> "Reach":
        for count in range(self._limit):
            if not self._waiting:
                return self
            if count % _PAUSE_EVERY == 0:
                self._heap.objects.pause()
            address, of = self._waiting.popleft()
            try:
                self._expand(address, of)
            except (OSError, ValueError) as error:  # a stale pointer leads to nothing
                debug.ignored(error)
        self.is_whole = self.is_whole and not self._waiting
        return self

    def _add_code(self, code: int, module: int, is_users: bool) -> None:
        names, table = self._heap.names_in(code), self._heap.table(module)
        self.add_names(names if is_users else names - _ANY_ATTRIBUTE)
        for name in sorted(names & table.keys()):
            self.globals.add((module, name))
            self.add(table[name], name if is_users else None)

    def _add_attributes(self, attributes: dict[str, int], only_named: bool) -> None:
        takes_any = not only_named or not self._names.isdisjoint(_ANY_ATTRIBUTE)
        for name, value in attributes.items():
            is_implicit = name.startswith("__") and name != "__init__"  # as `with` calls __enter__
            if takes_any or is_implicit or name in self._names:
                self.add(value, name)
            else:
                self._unnamed.setdefault(name, []).append(value)

    def _expand(self, address: int, of: Class) -> None:
        heap, name = self._heap, self.found[address]
        if of.kind in _CLOSED or of.is_leaf:
            return
        if of.name == "function":
            self._expand_function(address)
        elif of.builtin == "module":
            if heap.is_users_module(address):
                self._expand_module(address)
        elif of.is_type:
            self._expand_class(heap.class_at(address))
        elif of.is_generator:
            if frame := heap.frame_of(address):
                self.add_frame(frame)
        elif of.own:
            self._add_attributes(self._attributes(address, of), self._is_all_users(of))
            self._expand_class(of)
            self._expand_structure(address, of)
        else:
            self.add_all(self._attributes(address, of).values(), name)
            self._expand_structure(address, of)

    def _attributes(self, address: int, of: Class) -> dict[str, int]:
        found = self._heap.attributes(address)
        if of.kind is ObjectKind.THREAD:  # what it was given is only in its own frames
            return {name: each for name, each in found.items() if name not in _OF_A_THREAD}
        return found

    def _expand_structure(self, address: int, of: Class) -> None:
        heap, name = self._heap, self.found[address]
        if not of.is_container:
            own_dict = heap.dict_of(address, of)
            self.add_all((each for each in heap.fields(address, of) if each != own_dict), name)
            return
        before = len(self.found)
        self.add_all(heap.items(address, of), name)
        if heap.is_cut(address, of) and len(self.found) > before:
            self.is_whole = False

    def _expand_function(self, function: int) -> None:
        heap, word = self._heap, self._heap.memory.word
        code = word(function + heap.layout.function_code)
        if heap.is_users_code(code):
            self._add_code(code, word(function + heap.layout.function_globals), is_users=True)
            self.add(word(function + heap.layout.function_defaults))
        self.add(word(function + heap.layout.function_closure), self.found[function])

    def _expand_module(self, module: int) -> None:
        heap = self._heap
        names = heap.memory.word(module + heap.layout.object_size)
        public = {name: each for name, each in heap.table(names).items() if name[:2] != "__"}
        self.globals |= {(names, name) for name in self._names & public.keys()}
        self._add_attributes(public, only_named=True)

    def _expand_class(self, of: Class | None) -> None:
        if of is None:
            return
        for base in of.own:
            self._add_attributes(self._heap.members(base), self._is_all_users(of))

    def _is_all_users(self, of: Class) -> bool:
        """Else a library's base class may call any of its methods."""
        others = (self._heap.class_at(each) for each in of.bases if each not in of.own)
        return all(each is not None and each.name in _PLAIN_BASES for each in others)
