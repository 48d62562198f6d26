module aiter_go

go 1.26.0

require (
	github.com/DataDog/zstd v1.5.7
	golang.org/x/sync v0.25.0
	golang.org/x/sys v0.50.0
)
