// Package memory tests the promises about pinned memory. A process pins within one
// budget, Go's heap is not registered, and a peer holds keys only to the bytes
// meant for it, until they are revoked.
package memory
