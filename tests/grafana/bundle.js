// Builds the page into the folder that is named on the command line. NODE_PATH names the npm packages' folder.
const { cpSync } = require('node:fs');
const { build } = require('esbuild');

const [packages, folder] = [process.env.NODE_PATH, process.argv[2]];

// Grafana's packages import names that only other releases have, which only their CommonJS builds tolerate.
const asCommonJs = {
  name: 'as CommonJS',
  setup: ({ onResolve, resolve }) =>
    onResolve({ filter: /^@grafana\// }, ({ path, kind, resolveDir }) =>
      kind === 'import-statement' ? resolve(path, { kind: 'require-call', resolveDir }) : undefined
    ),
};

build({
  entryPoints: [`${__dirname}/page/main.jsx`],
  outdir: folder,
  bundle: true,
  nodePaths: [packages],
  jsx: 'automatic',
  logLevel: 'error',
  define: { 'process.env.NODE_ENV': '"production"', global: 'window' },
  loader: { '.ttf': 'empty' },
  plugins: [asCommonJs],
});

// The icons and the font go where Grafana's components look for them.
const font = (weight) => `${packages}/@fontsource/inter/files/inter-latin-${weight}-normal.woff2`;
const files = {
  [`${__dirname}/page/index.html`]: 'index.html',
  [`${packages}/@grafana/ui/dist/public/img`]: 'public/build/img',
  [font(400)]: 'public/fonts/inter/Inter-Regular.woff2',
  [font(500)]: 'public/fonts/inter/Inter-Medium.woff2',
};
for (const [source, target] of Object.entries(files)) {
  cpSync(source, `${folder}/${target}`, { recursive: true });
}
