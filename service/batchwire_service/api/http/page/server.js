// Asking the server: the poll for its figures, and single answers that outlast an outage.

import { element, fill } from "./show.js";

// A page that is out of view still polls, for the sake of its tab's title.
const POLL_SECONDS = 2, HIDDEN_POLL_SECONDS = 10;
// With the pause before it, a poll this late means that three were missed.
const LATE_SECONDS = 4;
const TIMEOUT_SECONDS = 30;
// No answer at all, a proxy that cannot connect, or a server that is preparing or stopping.
const TRANSIENT = ["unreachable", 502, 503];
const SILENT = "The server is not answering.";
const HOW_TO_LOG_IN = "type the token as the password in the browser's prompt. "
  + "The user name is ignored.";

let recoveries = 0;

class Failure extends Error {
  // `kind` is an HTTP status, "unreachable" or "timeout".
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

// Not from the document's own URL, which may hold a password.
export function urlOf(route) {
  return new URL(route, location.origin + location.pathname);
}

export async function fetchJson(route, options = {}) {
  let answer;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
    // Through the cache, a request would queue behind an unanswered one for the same URL.
    answer = await fetch(urlOf(route), { signal, cache: "no-store", ...options });
    if (answer.ok) return await answer.json();
  } catch (error) {
    if (["TimeoutError", "AbortError"].includes(error.name)) throw new Failure("timeout", SILENT);
    throw new Failure("unreachable", "The server cannot be reached.");
  }
  throw new Failure(answer.status, await explanation(answer));
}

async function explanation(answer) {
  if (answer.status === 401) {
    return `The server refused the token. Reload this page, and ${HOW_TO_LOG_IN}`;
  }
  const { detail } = (await answer.json().catch(() => null)) ?? {};
  if (Array.isArray(detail)) return detail.map(({ loc, msg }) => `${loc[1]}: ${msg}.`).join("\n");
  return detail ?? `The server answered with status ${answer.status}.`;
}

// Calls `onStatus` with each answer, and `onStale(state, reason)` when one is late or fails.
export async function watch(onStatus, onStale) {
  let wasStale = false;
  const stale = (state, reason) => {
    wasStale = true;
    onStale(state, reason);
  };
  for (;;) {
    const status = await poll(stale).catch((failure) => failure);
    if (status instanceof Failure) {
      // Asking again would bring back the prompt that the reader has just closed.
      if (status.kind === 401) return stale("token refused", status.message);
      stale(status.kind === "timeout" ? "not answering" : "unreachable", status.message);
    } else {
      if (wasStale) recoveries += 1;
      wasStale = false;
      onStatus(status);
    }
    await pause();
  }
}

// A late poll is reported but goes on, so that a slow link still gets its figures.
async function poll(onStale) {
  const ended = new AbortController();
  const late = setTimeout(async () => {
    onStale("not answering", SILENT);
    // A request also waits while the browser prompts for a password. This one never prompts.
    const options = { credentials: "omit", signal: ended.signal };
    const { kind } = await fetchJson("status/now", options).catch((failure) => failure);
    if (kind !== 401 || ended.signal.aborted) return;
    const hint = `If the browser asks for a password, the token was refused: ${HOW_TO_LOG_IN}`;
    onStale("not answering", hint);
  }, LATE_SECONDS * 1000);
  try {
    return await fetchJson("status/now");
  } finally {
    clearTimeout(late);
    ended.abort();
  }
}

// Ends early when the page comes into view.
function pause() {
  return new Promise((resume) => {
    setTimeout(resume, (document.hidden ? HIDDEN_POLL_SECONDS : POLL_SECONDS) * 1000);
    document.onvisibilitychange = () => document.hidden || resume();
  });
}

// An element that shows the answer to the latest question, or why there is none.
export class Answer {
  // `parts` makes elements from an answer and its route.
  // `advice` follows an error that waiting will not mend.
  constructor(parent, parts, advice = "") {
    Object.assign(this, { parent, parts, advice });
  }

  clear(note = "") {
    this.question = this.error = null;
    fill(this.parent, element("p", "faint", note));
  }

  // `schedule` is given the function that fetches, and chooses when to call it.
  ask(route, note, schedule = (fetchIt) => fetchIt()) {
    this.clear(note);
    this.question = { route, schedule };
    return this.load();
  }

  // Any failure is tried again after an outage. Without one, only a transient failure is: a
  // transform that raises or hangs must not be run again at every poll.
  retryIfDue() {
    if (!this.error) return;
    if (TRANSIENT.includes(this.error.kind) || this.recoveries !== recoveries) this.load();
  }

  async load() {
    const { question } = this;
    Object.assign(this, { error: null, recoveries });
    const answer = await question.schedule(() => fetchJson(question.route)).catch((error) => error);
    if (question !== this.question) return;
    if (answer instanceof Failure) {
      this.error = answer;
      const next = TRANSIENT.includes(answer.kind) ? "Trying again…" : this.advice;
      fill(this.parent, element("p", "error", `${answer.message} ${next}`.trim()));
    } else {
      this.parent.replaceChildren(...this.parts(answer, question.route));
    }
  }
}
