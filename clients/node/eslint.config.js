// For all of the repository's JavaScript, from its root.
import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["clients/**/*.js"], languageOptions: { globals: globals.nodeBuiltin } },
  { files: ["pkg/**/*.{js,cjs}"], languageOptions: { sourceType: "commonjs", globals: globals.node } },
];
