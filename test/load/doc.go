// Package load tests that a service's load leaves nothing failed or on a slow path:
// storms of dials, outages, paused servers, and short connections.
package load
