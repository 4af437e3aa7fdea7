// Package compat checks today's code against the releases in releases.txt.
//
// "scripts/test compat" builds three programs from each release and from today's
// tree: the verbline command, peer and surface. The tests here then compare the
// builds and run them against each other. They need the build tag compat, so that
// no other stage picks them up.
//
// It is a module of its own for two reasons: surface imports Prometheus, and a
// copy of go.mod can point the same source at a release's tree.
package compat
