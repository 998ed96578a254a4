// Each part draws itself once it is imported. The desk comes before the keys, as it may change the tool.

import "./classes.js";
import "./desk.js";
import "./header.js";
import "./keys.js";
import "./rail.js";
import "./results.js";
import { app, watch } from "./app.js";
import { start } from "./navigation.js";

watch(() => (document.body.dataset.mode = app.mode));
start();
