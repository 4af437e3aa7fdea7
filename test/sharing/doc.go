// Package sharing tests connections over shared memory: which get it, and what they do
// between real processes. The conformance suites run on it too.
package sharing
