"""Seeded random scripts over W&B's public API. A script is a list of lines for `scripts/observe.py`."""

import random

NUMBER_KEYS = ["a", "b", "epoch", "tick", "val/x", "val/y", "acc@0.5"]
IMAGE = "np.full((4, 4, 3), 9, np.uint8)"

INIT = {
    "entity": ["'team'"],
    "project": ["'project'"],
    "dir": ["'elsewhere'"],
    "notes": ["'why'"],
    "tags": ["['a', 'b']", "('c',)"],
    "config": [
        "{'lr': 0.1, 'net': {'depth': 2, 'kind': 'mlp'}}",
        "__import__('argparse').Namespace(lr=0.5, seed=1, net={'depth': 1})",
    ],
    "config_exclude_keys": ["['seed']"],
    "allow_val_change": ["True"],
    "group": ["'g'"],
    "job_type": ["'train'"],
    "force": ["False"],
    "reinit": ["'finish_previous'", "True", "'return_previous'", "'default'"],
    "save_code": ["False"],
    "tensorboard": ["False"],
    "sync_tensorboard": ["False"],
    "monitor_gym": ["False"],
    "settings": ["wandb.Settings(quiet=True)", "{'console': 'off'}"],
    "anonymous": ["'never'"],
}

REFUSED_INITS = [
    "wandb.init(mode='sometimes')",
    "wandb.init(resume='perhaps')",
    "wandb.init(id='a/b')",
    "wandb.init(project='a#b')",
    "wandb.init(tags=[''])",
    "wandb.init(resume='allow', fork_from='a?_step=1')",
    "wandb.init(resume_from='a?loss=1')",
    "wandb.init(config={'a': 1}, config_include_keys=['a'], config_exclude_keys=['a'])",
    "wandb.log({'a': 1})",
    "wandb.config.lr",
    "wandb.run",
    "[(run := wandb.init(mode='disabled')).disabled, run.log({'a': 1}), type(run), run.finish()]",
]

READS = [
    *(f"run.{name}" for name in ("name", "notes", "tags", "group", "job_type", "project", "sweep_id")),
    *(f"run.{name}" for name in ("id", "dir", "offline", "disabled", "resumed", "sweep_url", "step")),
    "[type(run), type(run.config), type(run.summary), type(run.settings), type(run.start_time)]",
    "[type(run) is wandb.Run, wandb.run is run, wandb.config is run.config, wandb.summary is run.summary]",
    "[type(run.config) is wandb.Config, dict(run.config_static), run.config.as_dict()]",
    "[getattr(run.settings, name) for name in ('mode', 'console', 'run_id', 'resume', 'sync_dir')]",
    "[os.path.isdir(run.dir), os.path.samefile(Path(run.dir, '../../latest-run/files'), run.dir)]",
    "[run.sync_dir, run.settings.program, run.settings.program_abspath]",
    "type(run.status())",
    "run.display()",
    "type(run.to_html())",
    "handlers()",
    "[modules_in_pickle(value) for value in (run, run.config, run.summary, wandb.log, wandb.init)]",
    "pickle.loads(pickle.dumps(run))",
    "pickle.loads(pickle.dumps(run.config))",
    "dict(pickle.loads(pickle.dumps(run.config_static)))",
    "copy.deepcopy(run) is run",
    "copy.deepcopy({'config': run.config})",
    "copy.copy(run.summary)",
    "run.summary['missing']",
    "run.config.missing",
    "run.missing = 1",
    "wandb.init() is run",
    "wandb.init(resume='must')",
    "wandb.setup().settings.mode",
    "run.pin_config_keys(['lr'])",
    "wandb.mark_preempting()",
    "run.write_logs('a line')",
    "run.unwatch()",
    "wandb.watch('no model')",
    "wandb.require('core')",
]

REFUSED = [
    "wandb.log([1])",
    "wandb.log({1: 1})",
    "wandb.log({'a': object()})",
    "wandb.log({'a': 1}, step=1000.5)",
    "wandb.log({'a': 1}, step='3')",
    "wandb.define_metric('')",
    "wandb.define_metric('a*b')",
    "wandb.define_metric('a', summary='median')",
    "wandb.save('*.txt', policy='never')",
    "wandb.save('/etc/hostname', base_path='.')",
    "wandb.alert('title', 'text', level='LOUD')",
    "wandb.log_artifact('no such file')",
    "wandb.log_artifact(3)",
    "run.log_artifact(artifact_with('m', 'x'), aliases=['a:b'])",
    "run.config.picture = wandb.Html('<b>no</b>')",
    "run.tags = ['']",
]

WITHOUT_A_SERVER = [
    *(f"run.{name}" for name in ("url", "project_url", "entity", "path")),
    "wandb.use_artifact('data:v0')",
    "wandb.use_model('absent:v0')",
    "run.link_artifact(artifact_with('linked', 'x'), 'models')",
    "wandb.login()",
]

OTHER_VALUES = [
    "{'word': 'hello', 'nothing': None, 'flag': True}",
    "{'list': [1, 2.5], 'short': np.arange(3)}",
    "{'long': np.arange(100.0), 'bins': wandb.Histogram([1, 2, 2], num_bins=2)}",
    f"{{'picture': wandb.Image({IMAGE}, caption='c')}}",
    f"{{'pictures': [wandb.Image({IMAGE}), wandb.Image({IMAGE})]}}",
    "{'page': wandb.Html('<b>bold</b>')}",
    "{'table': wandb.Table(['x', 'y'], [[1, 2]])}",
    "{'chart': wandb.plot.line(wandb.Table(['x', 'y'], [[1, 2]]), 'x', 'y')}",
    "{'cloud': wandb.Object3D(np.zeros((2, 3)))}",
]

FILES = [
    "wandb.save(write('saved/one.txt', 'one'))",
    "[write('two.md', 'two'), run.save('*.md', policy='end')]",
    "run.save(os.path.abspath(write('saved/three.txt', 'three')), base_path='saved', policy='now')",
    "run.save('s3://bucket/file')",
    "[(made := wandb.log_artifact(artifact_with('model', 'w'))).name, made.is_draft(), made.size]",
    "wandb.log_model(write('model.bin', 'weights'), name='weights')",
    "run.log_code(Path(write('code/main.py', 'pass')).parent, name='code').name",
    "artifact_with('alone', 'a').save()",
    "run.upsert_artifact(artifact_with('parts', 'a'), distributed_id='d').name",
    "run.finish_artifact(artifact_with('parts', 'b'), distributed_id='d').name",
    "wandb.alert('title', 'text', wandb.AlertLevel.WARN)",
]

AFTER_THE_END = [
    "wandb.run",
    "run.log({'a': 1})",
    "run.config.update({'late': 1})",
    "run.summary['late'] = 1",
    "run.name = 'late'",
    "run.use_artifact('data:v0')",
    "[dict(run.config), summary_of(run), run.id, run.finish()]",
]

FINAL_STATE = "json.dumps(plain([dict(run.config), summary_of(run), run.name, run.notes, run.tags]))"
ENDINGS = ["run.finish()", "wandb.finish()", "wandb.join()", "run.finish(1)", "with run: raise KeyError"]


class Scripts:
    def __init__(self, seed):
        self._chance = random.Random(seed)

    def anything(self, name, once, **init):
        """`once` are lines that the script must have somewhere."""
        arguments = {key: self._pick(INIT[key]) for key in INIT if self._chance.random() < 0.4}
        makers = [self._log] * 6 + [self._define, self._config, self._summary, self._label, self._look]
        lines = [self._pick(makers)() for _ in range(80)]
        for line in once:
            lines.insert(self._chance.randrange(len(lines)), line)
        return self._whole(lines, arguments | {"name": repr(name)} | init) + AFTER_THE_END

    def numbers(self, name, *, gives_steps=True, **init):
        """Only rows and the summary. Each rank has values of its own."""
        lines = [self._log(gives_steps) if n % 5 else self._look() for n in range(40)]
        return self._whole(lines, {"name": repr(name)} | init)

    def resumed(self, **init):
        """A part of a run. It looks at all that it gets from the parts before."""
        first = ["[run.resumed, run.name, run.notes, run.tags, dict(run.config)]", "summary_of(run)"]
        makers = [self._log] * 3 + [self._config, self._label]
        lines = [self._pick(makers)() for _ in range(15)]
        # W&B's server merges a section that is replaced, and misses an edit. The run has what the script had.
        lines = [line for line in lines if "'net'" not in line]
        # Until its first row, W&B gives 0 as a resumed run's step. After one with a step of its own, the tap
        # drops an older step as W&B does.
        first += [
            "run.log({'a': 1})",
            "run.log({}, step=run.step)",
            "run.summary['score'] = {'deep': run.step}",
        ]
        return self._whole(first + lines, init)

    def _whole(self, lines, arguments):
        init = f"run = wandb.init({', '.join(f'{key}={value}' for key, value in arguments.items())})"
        return [init, *lines, "run.log({'final': 1})", FINAL_STATE, self._pick(ENDINGS)]

    def _pick(self, choices):
        return self._chance.choice(choices)

    def _number(self):
        number = self._pick([self._chance.randint(-9, 9), self._chance.randint(-999, 999) / 8])
        return self._pick(["{}", "{}", "np.float32({})", "np.array([{}])"]).format(f"{number} + rank")

    def _log(self, gives_steps=True):
        keys = self._chance.sample(NUMBER_KEYS, self._chance.randint(0, 3))
        items = [f"{key!r}: {self._number()}" for key in keys]
        if self._chance.random() < 0.2:
            items.append(f"'deep': {{'er': {{'x': {self._number()}}}}}")
        step = self._pick([None, None, f"max(run.step + {self._chance.randint(-2, 2)}, 0)"])
        commit = self._pick([None, None, True, False])
        call = f"{self._pick(['wandb', 'run'])}.log({{{', '.join(items)}}}"
        return f"{call}, step={step if gives_steps else None}, commit={commit})"

    def _define(self):
        name = self._pick(["a", "b", "val/*", "val/x", "deep.er.x"])
        summary = self._pick([None, None, "min", "max", "min,max", "mean", "last", "first,max"])
        axis = self._pick([None, "epoch", "tick"])
        more = self._pick(["", "", ", step_sync=False", ", overwrite=True", ", hidden=True"])
        return f"wandb.define_metric({name!r}, {axis!r}, summary={summary!r}{more}).summary"

    def _config(self):
        number = self._chance.randint(0, 3)
        return self._pick(
            [
                f"wandb.config.lr = {number}",
                f"run.config['size'] = np.int64({number})",
                f"run.config.update({{'net': {{'width': {number}}}}}, allow_val_change=True)",
                f"run.config.update({{'seed': {number}}})",
                f"run.config['net']['heads'] = {number}",
                f"run.config.setdefaults({{'lr': 9, 'path': Path('p'), 'sizes': ({number}, 2)}})",
            ]
        )

    def _summary(self):
        return self._pick(
            [
                f"run.summary['score'] = {self._number()}",
                f"wandb.summary.update({{'best': {{'value': {self._number()}}}, 'verdict': 'good'}})",
                f"run.summary['best']['step'] = {self._number()}",
                f"run.summary['tick'] = {self._number()}",
                "del run.summary['score']",
            ]
        )

    def _label(self):
        word = self._pick("xyz")
        return self._pick(
            [
                f"run.notes = {word!r}",
                f"run.tags = sorted({{*run.tags, {word!r}}})",
                "run.tags = run.tags[1:] or ['t']",
            ]
        )

    def _look(self):
        return self._pick(["summary_of(run)", "summary_of(run)", "run.step", "dict(run.config)"])
