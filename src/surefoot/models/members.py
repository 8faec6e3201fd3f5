from surefoot.models.weights import check_distinct as check_distinct
