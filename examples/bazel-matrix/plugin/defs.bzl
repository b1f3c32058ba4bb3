"""A test rule that needs no download, as Bazel's own rules do."""

def _script_test(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(out, "#!/bin/bash\n" + ctx.attr.script + "\n", is_executable = True)
    return [DefaultInfo(executable = out, runfiles = ctx.runfiles(ctx.files.data))]

script_test = rule(_script_test, test = True, attrs = {"script": attr.string(), "data": attr.label_list()})
