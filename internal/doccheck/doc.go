// Package doccheck holds only tests. They check what "go doc" shows of every public
// package: it names no internal package, and it explains each error and field. They also
// check that the manual's links lead somewhere.
package doccheck
