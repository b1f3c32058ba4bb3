// A lane for each GPU of each job. Whatever no test covers is idle time, or a worker's start.
// Workers may share a GPU, so the lanes do not add up to GPU time: every such figure is the recorded one.

const COLUMNS = 2000;
const MARKS_A_LANE = 300;
const JOBS_OPEN = 1;
const NAMED_FROM = 0.04; // The part of a lane that a test must fill to show its name.

const outcomeOf = (attempt) => outcomes[attempts.outcome[attempt]];
const isLong = (attempt, [from, to]) => attempts.ms[attempt] >= NAMED_FROM * (to - from);

// For each job, a map from a lane's name to its [test, attempt] pairs, flattened.
function lanesByJob() {
  const jobs = results.jobs.map(({ gpus }) => new Map(gpus.map((gpu) => [`GPU ${gpu}`, []])));
  const targets = results.lanes.map(({ job, gpus, slot }) => {
    const names = gpus.length ? gpus.map((gpu) => `GPU ${gpu}`) : [`CPU slot ${slot ?? 0}`];
    return names.map((name) => jobs[job].get(name) ?? jobs[job].set(name, []).get(name));
  });
  for (let test = 0; test < testCount; test++) {
    for (let attempt = firstAttempt[test]; attempt < firstAttempt[test + 1]; attempt++) {
      if (attempts.start[attempt] >= 0) for (const lane of targets[attempts.lane[attempt]]) lane.push(test, attempt);
    }
  }
  return jobs.map((lanes) => [...lanes].filter(([name, pairs]) => pairs.length || name.startsWith("GPU")));
}

// The stretches in which at least one test ran: workers may share a GPU.
function busyStretches(pairs) {
  const inOrder = pairs.filter((_, index) => index % 2).sort((a, b) => attempts.start[a] - attempts.start[b]);
  const stretches = [];
  for (const attempt of inOrder) {
    const [start, last] = [attempts.start[attempt], stretches.at(-1)];
    const end = start + attempts.ms[attempt];
    if (last && start <= last[1] + 1) last[1] = Math.max(last[1], end);
    else stretches.push([start, end]);
  }
  return stretches;
}

function place(element, start, end, [from, to]) {
  element.style.left = `${((start - from) / (to - from)) * 100}%`;
  element.style.width = `${((end - start) / (to - from)) * 100}%`;
  return element;
}

function mark(test, attempt, range) {
  const outcome = outcomeOf(attempt);
  const title = `${inWords(outcome)} after ${duration(attempts.ms[attempt])}: ${testId(test)}`;
  const className = isRed[attempts.outcome[attempt]] ? outcome : "busy";
  const name = isLong(attempt, range) && span("", testId(test).replace(/^.*?::/, ""));
  const button = make("button", { className, title, ariaLabel: title, onclick: () => showTest(test) }, name);
  return place(button, attempts.start[attempt], attempts.start[attempt] + attempts.ms[attempt], range);
}

// A lane is one stop for Tab, and the arrow keys move along it. Past the limit, a mark is made when it is reached.
function trackView(canvas, marked, range) {
  const track = make("div", { className: "track" }, canvas);
  const marks = new Map();
  const markAt = (rank) => {
    if (!marks.has(rank)) {
      const onkeydown = (event) => {
        const next = { ArrowLeft: rank - 1, ArrowRight: rank + 1, Home: 0, End: marked.length - 1 }[event.key];
        if (!marked[next] || event.altKey || event.metaKey) return;
        event.preventDefault();
        markAt(next).focus();
      };
      marks.set(rank, track.appendChild(Object.assign(mark(...marked[rank], range), { tabIndex: rank ? -1 : 0, onkeydown })));
    }
    return marks.get(rank);
  };
  const isGrave = (rank) => !["failed", "error"].includes(outcomeOf(marked[rank][1]));
  const ranks = [...marked.keys()].sort((a, b) => !b - !a || isGrave(b) - isGrave(a));
  for (const rank of ranks.slice(0, MARKS_A_LANE).reverse()) markAt(rank);
  canvas.onclick = ({ offsetX }) => {
    const msAPixel = (range[1] - range[0]) / canvas.clientWidth;
    const time = range[0] + offsetX * msAPixel;
    const hit = marked.findLast(([, attempt]) => attempts.start[attempt] <= time && time <= attempts.start[attempt] + attempts.ms[attempt] + 3 * msAPixel);
    if (hit) showTest(hit[0]);
  };
  return track;
}

function laneView(name, pairs, stretches, range) {
  const canvas = make("canvas", { width: COLUMNS, height: 1, ariaHidden: "true" });
  const scale = COLUMNS / (range[1] - range[0]);
  const marked = [];
  for (let index = 0; index < pairs.length; index += 2) {
    if (isRed[attempts.outcome[pairs[index + 1]]] || isLong(pairs[index + 1], range)) marked.push(pairs.slice(index, index + 2));
  }
  marked.sort(([, a], [, b]) => attempts.start[a] - attempts.start[b]);
  const painted = marked.filter(([, attempt]) => isRed[attempts.outcome[attempt]]).map(([, attempt]) => [attempts.start[attempt], attempts.start[attempt] + attempts.ms[attempt]]);
  const paint = () => {
    const pen = canvas.getContext("2d");
    pen.clearRect(0, 0, COLUMNS, 1);
    for (const [colour, spans, least] of [["--busy", stretches, 0.25], ["--red", painted, 3]]) {
      pen.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(colour);
      for (const [start, end] of spans) pen.fillRect((start - range[0]) * scale, 0, Math.max((end - start) * scale, least), 1);
    }
  };
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  const troubles = [["timeout", "hang", "hangs"], ["crashed", "crash", "crashes"]].map(([outcome, ...nouns]) => {
    const size = marked.filter(([, attempt]) => outcomeOf(attempt) === outcome).length;
    return size && span(outcome, counted(size, ...nouns), " ");
  });
  const remark = span("muted", troubles.some(Boolean) ? troubles : !pairs.length && "unused");
  return make("div", { className: "lane" }, span("", name), trackView(canvas, marked, range), remark);
}

function jobTimeline(job, lanes) {
  lanes.sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  const busy = lanes.map(([, pairs]) => busyStretches(pairs));
  const used = busy.filter((stretches) => stretches.length);
  const from = Math.min(...used.map((stretches) => stretches[0][0]), ...job.stages.map((stage) => stage.start));
  const to = Math.max(from + 1, ...used.map((stretches) => stretches.at(-1)[1]), ...job.stages.map((stage) => stage.end ?? 0));
  const labels = job.stages.map(({ name, start, end }) =>
    place(make("span", { title: name }, `${name}, ${duration((end ?? to) - start)}`), start, end ?? to, [from, to]));
  return [
    paragraph("muted", job.gpuTime !== overview.gpuTime && job.gpuTime),
    ...lanes.map(([name, pairs], index) => laneView(name, pairs, busy[index], [from, to])),
    make("div", { className: "lane" }, span(""), make("div", { className: "axis" }, labels), span("muted", duration(to - from))),
  ];
}

const timedJobs = lanesByJob().map((lanes, job) => [results.jobs[job], lanes]).filter(([, lanes]) => lanes.some(([, pairs]) => pairs.length));

function timelineView() {
  const jobView = ([job, lanes], rank) => fold(`job:${job.title}`, span("main", job.title), () => jobTimeline(job, lanes), rank < JOBS_OPEN);
  return [paragraph("muted", overview.gpuTime), ...timedJobs.map(jobView)];
}
