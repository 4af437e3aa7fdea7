// Package stripes tests connections that spread batches and placed bodies over several
// rails: when they get further rails, what stays in order, and what a rail's failure costs.
package stripes
