// Shows the view that the address names, and stops the traffic of the other.

import { element } from "./draw.js";
import * as flood from "./flood.js";
import * as volley from "./volley.js";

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

addEventListener("hashchange", showChosenView);
// Charts are drawn at their real width, so that their text keeps its size on a phone.
addEventListener("resize", () => VIEWS[chosenName()].draw());
// A browser may keep a page that was left, with its socket, for the Back button.
addEventListener("pagehide", flood.stop);
showChosenView();
