"""Reads the uses of TensorRT in some source, and holds them against one of its libraries.

    python tensorrt_names.py FOLDER < [sources by name, the names that a full library has]

It needs only the standard library, since it runs on whichever Python the bindings in FOLDER were built for.
Branches on `hasattr` or `VERSION` are followed as that library would take them.
"""

import ast
import importlib
import json
import re
import sys
from pathlib import Path

# TensorRT's objects are untyped in the source, so a variable's name tells its class.
CLASSES = {
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
    "builder": "Builder",
    "config": "IBuilderConfig",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
}


class Checker(ast.NodeVisitor):
    def __init__(self, trt, absent):
        self.trt, self.absent = trt, absent
        self.aliases, self.checked, self.problems = {"trt": trt}, set(), []

    def find(self, node):
        """The TensorRT module, class or member that an expression stands for, else None."""
        if isinstance(node, ast.Call):
            return made if isinstance(made := self.find(node.func), type) else None
        if isinstance(node, ast.Attribute) and (owner := self.find(node.value)) is not None:
            return getattr(owner, node.attr, None)
        if isinstance(node, ast.Name) and node.id in self.aliases:
            return self.aliases[node.id]
        name = getattr(node, "id", None) or getattr(node, "attr", "").lstrip("_")
        ours = ast.unparse(node).endswith(("source.config", "._context"))  # the model's settings; CUDA's context
        return None if ours else getattr(self.trt, CLASSES.get(name, ""), None)

    def decide(self, test):
        """True or False if the library settles the condition, else None."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self.decide(test.operand)) is None else not inner
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return False if False in map(self.decide, test.values) else None
        if isinstance(test, ast.Call) and ast.unparse(test.func) == "VERSION.startswith":
            return self.trt.__version__.startswith(ast.literal_eval(test.args[0]))
        if isinstance(test, ast.Call) and ast.unparse(test.func) == "hasattr":
            owner = self.find(test.args[0])
            return True if owner is None else hasattr(owner, test.args[1].value)  # only asked of what is newer than 8
        return None

    def block(self, statements):
        for statement in statements:
            self.visit(statement)
            if type(statement) is ast.If and type(statement.body[-1]) is ast.Return and self.decide(statement.test):
                return

    def visit_FunctionDef(self, node):
        outer, self.aliases = self.aliases, dict(self.aliases)
        self.block(node.body)
        self.aliases = outer

    def visit_If(self, node):
        self.visit(node.test)
        taken = self.decide(node.test)
        for branch, wanted in ((node.body, True), (node.orelse, False)):
            if taken in (wanted, None):
                self.block(branch if isinstance(branch, list) else [branch])

    visit_IfExp = visit_If

    def visit_Assign(self, node):
        target, value = node.targets[0], node.value
        for name, part in zip(getattr(target, "elts", [target]), getattr(value, "elts", [value])):
            if isinstance(name, ast.Name) and isinstance(found := self.find(part), type):
                self.aliases[name.id] = found
            elif isinstance(name, ast.Name) and ast.unparse(part) == "source.config":
                self.aliases[name.id] = None
        self.generic_visit(node)

    def visit_ClassDef(self, node):
        """TensorRT calls a subclass back by position, and swallows the error if the arguments do not fit."""
        for base in filter(None, map(self.find, node.bases)):
            documented = dict(re.findall(r"def (\w+)\((self[^)]*)\)", base.__doc__))
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and method.name in documented:
                    self.checked.add(method.name)
                    if len(method.args.args) != len(documented.pop(method.name).split(",")):
                        self.problems.append(f"{node.name}.{method.name} has the wrong arguments")
            self.problems += [f"{node.name} lacks {name}" for name in documented]
        self.generic_visit(node)

    def visit_Attribute(self, node):
        if (owner := self.find(node.value)) is not None and not (owner is self.trt and node.attr in self.absent):
            self.checked.add(node.attr)
            if not hasattr(owner, node.attr):
                self.problems.append(f"there is no {ast.unparse(node)}")
        self.generic_visit(node)

    def visit_Call(self, node):
        target = self.find(node.func)
        forms = signatures(target.__init__ if isinstance(target, type) else target)
        given = len(node.args) - ast.unparse(node.func).endswith(".__init__")
        keywords = {keyword.arg for keyword in node.keywords}
        if forms and not any(fits(form, given, keywords) for form in forms):
            self.problems.append(f"{ast.unparse(node)} fits none of {forms}")
        self.generic_visit(node)


def signatures(function):
    """Each overload, from pybind11's docstring, as its parameters' names and whether each has a default."""
    lines = re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", (callable(function) and function.__doc__) or "", re.MULTILINE)
    forms = [[(part.split(":")[0], " = " in part) for part in re.split(r", (?=\w+: )", line) if part] for line in lines]
    return [[parameter for parameter in form if parameter[0] != "self"] for form in forms]


def fits(form, given, keywords):
    rest = dict(form[given:])
    return given <= len(form) and keywords <= set(rest) and all(rest[name] for name in set(rest) - keywords)


def check(trt, sources, full_names):
    problems, checked, absent = [], set(), set(full_names) - set(dir(trt))
    for name, text in sources.items():
        checker = Checker(trt, absent)
        checker.visit(ast.parse(text))
        problems += [f"{name}: {problem}" for problem in checker.problems]
        checked |= checker.checked
    runtime = {name for kind in (trt.ICudaEngine, trt.IExecutionContext) for name in dir(kind)}
    used = {node.attr for text in sources.values() for node in ast.walk(ast.parse(text)) if type(node) is ast.Attribute}
    escaped = {name for name in used & runtime if name.count("_") > 1} - checked
    return {"problems": problems, "checked": list(checked), "escaped": list(escaped), "names": dir(trt)}


def import_as_tensorrt(folder):
    sys.path.insert(0, str(folder))
    sys.modules["tensorrt"] = importlib.import_module(next(folder.glob("*_bindings")).name)
    return sys.modules["tensorrt"]


if __name__ == "__main__":
    json.dump(check(import_as_tensorrt(Path(sys.argv[1])), *json.load(sys.stdin)), sys.stdout)
