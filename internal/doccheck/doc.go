// Package doccheck holds only tests. They check what "go doc" shows of every public
// package: it names no internal package, and it explains each error and field.
package doccheck
