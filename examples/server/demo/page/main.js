// Shows the view that the address names, stops the traffic of the other, and follows the server's policy.

import { element, OUT_OF_REACH, showProblem } from "./draw.js";
import * as flood from "./flood.js";
import { setRules } from "./rules.js";
import * as volley from "./volley.js";

const POLL_MS = 1000;
const VIEWS = { limits: volley, overload: flood };
const chosenName = () => location.hash === "#overload" ? "overload" : "limits";

function showChosenView() {
  for (const [name, view] of Object.entries(VIEWS)) {
    const isChosen = name === chosenName();
    element(`${name}-view`).hidden = !isChosen;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = isChosen ? "page" : null;
    if (!isChosen) view.stop();
  }
  VIEWS[chosenName()].draw();
}

async function followServer() {
  try {
    const response = await fetch("/demo/rules");
    if (response.ok) setRules(await response.json());
    showProblem("server-problem", response.ok ? "" : await response.text());
  } catch {
    showProblem("server-problem", OUT_OF_REACH);
  }
  setTimeout(followServer, POLL_MS);
}

// The second click of a double click would send a second volley, or stop the flood that the first began.
addEventListener("click", event => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("hashchange", showChosenView);
// Charts are drawn at their real width, so that their text keeps its size on a phone.
addEventListener("resize", () => VIEWS[chosenName()].draw());
// A browser may keep a page that was left, with its socket, for the Back button.
addEventListener("pagehide", flood.stop);
showChosenView();
followServer();
